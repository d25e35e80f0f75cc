# A rehearsal: it trains every sweep at toy scale, and draws no conclusion.
rehearsal: true
dataset: mnist5k
width: 0.0625
epsilon: 0.05
attack_steps: 3
n: 40
snapshots: [2, 6]
seeds: [0]
depths: [11, 13]
small_n: 40
small_epochs: 3
depth_seeds: [0]
cifar100_seeds: []  # it would need a download
train_points: 2
test_points: 2
