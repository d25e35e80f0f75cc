# A rehearsal: it trains every sweep at toy scale, and draws no conclusion.
rehearsal: true
datasets: [mnist5k]
widths: [32, 64]
depths: [4]
seeds: [0, 1]
epochs: 40
exact_statistics: false
