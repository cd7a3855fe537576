"""The small models that `shardwright check` trains. They need no package but PyTorch, and no data."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_HEAD = 32
_CLASSES = 10


class _Block(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.dropout, self.norms = dropout, nn.ModuleList([nn.LayerNorm(width), nn.RMSNorm(width)])
        self.attend, self.merge = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width)
        self.feed = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.attend(self.norms[0](x)).unflatten(-1, (3, -1, _HEAD)).permute(2, 0, 3, 1, 4)
        heads = F.scaled_dot_product_attention(query, key, value, dropout_p=self.dropout, is_causal=True)
        x = x + self.merge(heads.transpose(1, 2).flatten(2))
        return torch.add(x, F.dropout(self.feed(self.norms[1](x)), self.dropout))


class LanguageModel(nn.Module):
    """`width` is a multiple of 32."""

    def __init__(self, width: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.length, self.words = width // 2, 8 * width
        self.embed, self.block = nn.Embedding(self.words, width), _Block(width, dropout)
        self.head = nn.Linear(width, self.words, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.head(self.block(self.embed(tokens)))
        return logits.flatten(0, 1)

    def batch(self, rows: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Only a few of the words occur, which is something to learn within a few steps."""
        tokens = torch.randint(self.words // 16, (rows, self.length + 1), generator=generator)
        return tokens[:, :-1].contiguous(), tokens[:, 1:].flatten()


class ConvNet(nn.Sequential):
    def __init__(self, width: int) -> None:
        channels = width // 8
        super().__init__(
            *(nn.Conv2d(3, channels, 3, padding=1, bias=False), nn.BatchNorm2d(channels), nn.SiLU(), nn.AvgPool2d(2)),
            *(nn.Conv2d(channels, 2 * channels, 3, stride=2), nn.SiLU()),
            *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2 * channels, _CLASSES)),
        )
        self.side = width // 4

    def batch(self, rows: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """An image's brightness gives its class away."""
        labels = torch.randint(_CLASSES // 2, (rows,), generator=generator)
        return torch.randn(rows, 3, self.side, self.side, generator=generator) + labels.view(-1, 1, 1, 1), labels
