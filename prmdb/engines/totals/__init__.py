"""The mean, standard deviation and interval of sums over many variables, without the distribution of the sums."""
