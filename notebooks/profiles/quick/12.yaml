# A rehearsal: it trains every sweep at toy scale, and draws no conclusion.
rehearsal: true
dataset: mnist5k
width: 0.0625
sizes: [40]
rates: [0.05]
taus: [0.02, 1.0]
steps: 20
batch_size: 20
short_sizes: []
seeds: [0]
epsilon: 0.1
points: 10
