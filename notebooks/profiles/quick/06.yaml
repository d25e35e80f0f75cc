# A rehearsal: it trains every sweep at toy scale, and draws no conclusion.
rehearsal: true
datasets: [mnist5k]
width: 0.0625
seeds: [0]
epochs: 12
batch_size: 20
lr: 0.02
epsilon: 0.1
attack_steps: 3
points: 20
search_points: 3
sizes: [40]
decays: [0.0, 0.0005, 0.1]
