# A rehearsal: it trains every sweep at toy scale, and draws no conclusion.
rehearsal: true
datasets: [mnist5k]
widths: [32, 64]
depths: [4]
seeds: [0, 1]
epochs: 40
exact_statistics: false
points: 60
local_points: 10
protocol_points: 10
check_points: 3
proof_widths: {mnist5k: [32, 64]}
proof_points: 3
