# A rehearsal: it trains every sweep at toy scale, and draws no conclusion.
rehearsal: true
widths: [16, 32]
seeds: [0, 1]
depths: {mnist5k: [4]}
equal_epochs: {mnist5k: 2}
sam_datasets: [mnist5k]
sam_widths: [16]
step_dataset: mnist5k
cnn_dataset: mnist5k
cnn_samples: 300
epochs: 3
points: 20
protocol_points: 4
check_points: 2
