"""What expressions hold: tensors, networks or something else."""
