# The paper's own scale, for a GPU.
datasets: [cifar10, cifar100]
sizes: [10000, 20000, 30000, 40000, 50000]
depths: [11, 13, 16, 19]
width: 1.0
first_seeds: []
attack_steps: 20
step: 0.25
points: 50000
search_points: 2000
