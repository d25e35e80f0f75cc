# A rehearsal: it trains every sweep at toy scale, and draws no conclusion.
rehearsal: true
dataset: mnist5k
n: 40
width: 0.0625
epochs: 10
seeds: [0]
pilot_penalties: [0.1]
epsilon: 0.05
attack_steps: 3
train_points: 2
test_points: 2
