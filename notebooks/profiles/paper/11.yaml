# The paper's own scale, for a GPU.
widths: [128, 256, 512, 1024]
seeds: [0, 1, 2, 3, 4]
depths: {mnist: [4, 8], cifar10: [4, 8]}
cnn_samples: 50000
epochs: 500
points: 10000
protocol_points: 1000
check_points: 200
