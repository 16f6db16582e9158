"""The errors of the numerics. Each carries the index of the latent or the factor that caused it."""

from prmdb.errors import RefusedError


class NotPositiveDefiniteError(Exception):
    """A precision matrix is indefinite or numerically singular. `latent_index` is the first failed pivot."""

    def __init__(self, latent_index: int) -> None:
        super().__init__(latent_index)
        self.latent_index = latent_index


class NoFiniteModeError(RefusedError):
    """The density is flat or unbounded in a direction in which the latent `latent_index` moves most."""

    latent_index: int


def build_singular_error(location: str, latent_index: int) -> NoFiniteModeError:
    """Build the error for a precision matrix whose factorization fails at the latent `latent_index`."""
    error = NoFiniteModeError(
        location,
        "the precision matrix is singular to working precision here, or so nearly that rounding would change the "
        "answer, as when the sds of linked variables differ by many orders of magnitude",
        "narrow the widest prior, raise the smallest sd, or replace that distribution by a `value`",
    )
    error.latent_index = latent_index
    return error


class InvalidDensityError(RefusedError):
    """The factor `row_index` of the group `group_index`, or its derivative, is not finite at the starting point."""

    group_index: int
    row_index: int
