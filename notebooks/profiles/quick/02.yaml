# A rehearsal: it trains every sweep at toy scale, and draws no conclusion.
rehearsal: true
datasets: [mnist5k]
widths: [16, 64]
seeds: [0, 1]
