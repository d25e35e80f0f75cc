# A rehearsal: it trains every sweep at toy scale, and draws no conclusion.
rehearsal: true
dataset: mnist5k
n: 60
width: 0.125
epochs: 10
seeds: [0]
pilot_penalties: [0.1]
epsilon: 0.05
attack_steps: 3
train_points: 4
test_points: 4
