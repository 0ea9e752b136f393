"""A two-stage detector in miniature, whose target assignment runs with gradients on and keeps what it computes."""

import paddle


class RoiHead(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.fc = paddle.nn.Linear(64, 256)
        self.cache = []

    def get_targets(self, proposals):
        overlap = paddle.tanh(self.fc(proposals) * 0.1).mean()
        self.cache.append(overlap)
        return float(overlap)


class Detector(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.backbone = paddle.nn.Linear(64, 64)
        self.roi_head = RoiHead()

    def forward(self, points):
        features = self.backbone(points)
        return ((features - self.roi_head.get_targets(features)) ** 2).mean()


def train(model, run, steps):
    optimizer = paddle.optimizer.SGD(0.01, parameters=model.parameters())
    for step in range(steps):
        run.step("train", sample=step)
        model(paddle.randn([1024, 64])).backward()
        optimizer.step()
        optimizer.clear_grad()
