# A rehearsal: it trains every sweep at toy scale, and draws no conclusion.
rehearsal: true
resolution: 300
