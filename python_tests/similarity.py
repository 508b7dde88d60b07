"""How near a whole result is to the right one."""

import numpy as np


def similarity(have, want):
    """The cosine where the two have the same norm, and lower where they do not.

    A cosine alone would pass a result with a wrong scale. NaN gives -inf, which `min` cannot skip.
    """
    assert have.shape == want.shape
    x, y = (each.astype("float64").ravel() for each in (have, want))
    value = 1 - (x - y) @ (x - y) / (2 * (y @ y) or 1)
    return -np.inf if np.isnan(value) else float(value)
