# The paper's own scale, for a GPU.
datasets: [mnist, cifar10, cifar100]
n: 1024
widths: [32, 64, 128, 256, 512, 1024]
epochs: 5000
