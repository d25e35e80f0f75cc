# A rehearsal: it trains every sweep at toy scale, and draws no conclusion.
rehearsal: true
datasets: [mnist5k]
width: 0.125
seeds: [0]
epochs: 20
batch_size: 20
lr: 0.01
epsilon: 0.1
attack_steps: 3
points: 100
search_points: 10
sizes: [120]
decays: [0.0, 0.0005, 0.1]
