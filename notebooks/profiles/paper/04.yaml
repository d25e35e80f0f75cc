# The paper's own scale, for a GPU.
widest: {cifar10 4: 1024, cifar10 8: 1024}
seeds: [0, 1, 2, 3, 4]
epochs: 500
points: 10000
protocol_points: 10000
check_points: 200
proof_points: 1000
