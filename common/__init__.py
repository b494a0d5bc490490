"""What every recipe needs and nobody should rewrite."""
