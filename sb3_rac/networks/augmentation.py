"""Random shifts of the images that the networks train on."""

import torch
from torch import Tensor

_BORDER_OFFSET = 0.25


def shift_images(images: Tensor, uniform: Tensor, max_shift: int) -> Tensor:
    """Shift the first half of a (batch, channels, height, width) batch by up to `max_shift` pixels along each axis.

    The uncovered border repeats the edge and is brighter, so a network can tell the shift. Together with the unshifted
    half, that lets it learn the values of real images where absolute position matters.

    :param uniform: (batch, 2).
    """
    count, (height, width) = len(images) // 2, images.shape[2:]
    offsets = (uniform[:count] * (2 * max_shift + 1)).long() - max_shift
    rows = (torch.arange(height, device=images.device) + offsets[:, :1])[:, :, None]
    columns = (torch.arange(width, device=images.device) + offsets[:, 1:])[:, None]
    inner_rows, inner_columns = rows.clamp(0, height - 1), columns.clamp(0, width - 1)
    pixels = images.permute(0, 2, 3, 1)
    shifted = pixels[torch.arange(count, device=images.device)[:, None, None], inner_rows, inner_columns]
    is_border = (rows != inner_rows) | (columns != inner_columns)
    return torch.cat([shifted + _BORDER_OFFSET * is_border[..., None], pixels[count:]]).permute(0, 3, 1, 2)
