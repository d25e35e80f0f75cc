# A rehearsal: it trains every sweep at toy scale, and draws no conclusion.
rehearsal: true
datasets: [mnist5k]
widths: [32, 64, 128]
seeds: [0, 1]
epochs: 40
exact_statistics: false
points: 200
local_points: 25
protocol_points: 50
check_points: 10
proof_widths: {mnist5k: [32, 64]}
proof_points: 4
