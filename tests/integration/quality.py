"""Quality assertions with negative controls: a limit that accepts a degraded baseline fails its test."""

import math

from torch.nn.functional import adaptive_avg_pool2d, interpolate

from .graphs import compute_gradient_rms, compute_normalized_mse

BLUR_FACTOR = 4
# Of the gradient RMS, relative to the baseline's. The normalized MSE alone accepts a mild blur or added noise.
SHARPNESS_TOLERANCE = 0.33


def blur_image(image):
    """Downscale the last two dimensions by BLUR_FACTOR, and upscale them again."""
    size = image.shape[-2:]
    downscaled = adaptive_avg_pool2d(image.reshape(-1, 1, *size), [math.ceil(side / BLUR_FACTOR) for side in size])
    return interpolate(downscaled, size, mode="bilinear").view(image.shape)


def fill_with_mean(image):
    """Replace each plane of the last two dimensions by its mean, which gives a flat color."""
    return image.mean((-2, -1), keepdim=True).expand_as(image)


def build_controls(baseline):
    return {"blur": blur_image(baseline), "flat_color": fill_with_mean(baseline)}


def assert_error_below(compute_error, result, baseline, limit, **extra_controls):
    """Assert that `compute_error(result, baseline)` is below `limit`, and that no negative control's error is.

    The controls are a blurred `baseline`, a flat one, and `extra_controls`. Height and width must be the last two
    dimensions.
    """
    error = float(compute_error(result, baseline))
    assert error < limit, f"{compute_error.__name__} is {error:.4g}, expected below {limit:.4g}"
    for name, control in (build_controls(baseline) | extra_controls).items():
        error = float(compute_error(control, baseline))
        assert error >= limit, f"{compute_error.__name__} of control {name} is {error:.4g}, below limit={limit:.4g}"


def assert_statistic_matches(compute_statistic, result, baseline, tolerance, **extra_controls):
    """Assert that `compute_statistic` of `result` is that of `baseline`, within the relative `tolerance`."""

    def compute_relative_error(candidate, reference):
        return abs(compute_statistic(candidate) / compute_statistic(reference) - 1)

    compute_relative_error.__name__ = f"relative error of {compute_statistic.__name__}"
    assert_error_below(compute_relative_error, result, baseline, tolerance, **extra_controls)


def assert_similar(latent, baseline, limit, **extra_controls):
    """Assert a normalized MSE below `limit`, and the sharpness of `baseline`. `extra_controls` apply to the MSE."""
    assert_error_below(compute_normalized_mse, latent, baseline, limit, **extra_controls)
    assert_statistic_matches(compute_gradient_rms, latent, baseline, SHARPNESS_TOLERANCE)
