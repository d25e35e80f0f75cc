# The paper's own scale, for a GPU.
resolution: 1500
