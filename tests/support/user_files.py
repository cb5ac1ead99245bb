"""A user's file, as the samples that it holds."""

from bench.data.user_files.reading import read_user_file


def read_samples(path):
    return [row.sample for row in read_user_file(path).rows]
