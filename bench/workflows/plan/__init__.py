"""`bench plan`: what cells will take in time, memory and disk, worked out before any weight is loaded."""
