"""What every package needs: errors, files, hashes, caches and the ranks of a sharded cell."""
