# A rehearsal: it grows small forests, and draws no conclusion.
rehearsal: true
sizes: [1, 2, 4]
seeds: [0, 1]
points: 3
