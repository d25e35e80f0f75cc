# The paper's own scale, for a GPU.
sizes: [50000]
depths: [16, 19]
width: 1.0
decays: [0.0, 0.0005, 0.001, 0.002, 0.003, 0.004, 0.005, 0.006, 0.007, 0.008, 0.009, 0.01]
attack_steps: 20
step: 0.25
points: 50000
search_points: 2000
