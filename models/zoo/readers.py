"""The zoo's networks that read a line of text in an image, or tag each word of a text."""

from torch import Tensor, nn

from models.zoo.networks import cba


class Crnn(nn.Module):
    """The CRNN of Shi, Bai and Yao, for grey lines that are 32 pixels high and of any width."""

    def __init__(self, hidden: int = 256, characters: int = 97) -> None:
        super().__init__()
        relu, halve_height = nn.ReLU, nn.MaxPool2d(2, (2, 1), (0, 1))
        self.features = nn.Sequential(
            cba(1, 64, 3, act=relu), nn.MaxPool2d(2),
            cba(64, 128, 3, act=relu), nn.MaxPool2d(2),
            cba(128, 256, 3, act=relu), cba(256, 256, 3, act=relu), halve_height,
            cba(256, 512, 3, act=relu), cba(512, 512, 3, act=relu), halve_height,
            nn.Conv2d(512, 512, 2), nn.BatchNorm2d(512), relu(),
        )  # fmt: skip
        self.lstms = nn.ModuleList(nn.LSTM(n, hidden, bidirectional=True) for n in (512, hidden))
        self.linears = nn.ModuleList(nn.Linear(2 * hidden, n) for n in (hidden, characters))

    def forward(self, image: Tensor) -> Tensor:
        x = self.features(image).squeeze(2).permute(2, 0, 1)
        for lstm, linear in zip(self.lstms, self.linears, strict=True):
            x = linear(lstm(x)[0])
        return x.transpose(0, 1)


class Tagger(nn.Module):
    """A BERT, a bidirectional LSTM, and each token's scores. The LSTM reads the padding too."""

    def __init__(self, bert: nn.Module, width: int = 768, hidden: int = 256, tags: int = 9) -> None:
        super().__init__()
        self.bert, self.scores = bert, nn.Linear(2 * hidden, tags)
        self.lstm = nn.LSTM(width, hidden, batch_first=True, bidirectional=True)

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        return self.scores(self.lstm(self.bert(input_ids=ids, attention_mask=mask)[0])[0])
