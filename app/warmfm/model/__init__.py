"""The public LightFM-style hybrid matrix factorization library. Arrays in, arrays out."""
