"""What is solved: losses, sparsity sets, design matrices and generated problems."""
