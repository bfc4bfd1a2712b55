"""The kit's PyTorch loads, with random weights: `loads.py server BATCH` and `loads.py job`.

Like cuda-client, it takes a command on each line of standard input, gives a JSON reply to each, and ends with its input.
"""

import json
import os
import select
import sys
import time
import traceback

DEVICE = "cuda"


def resnet50():
    from torch import nn

    def convolution(inputs, outputs, size, stride=1):
        return [nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)]

    class Bottleneck(nn.Module):
        def __init__(self, inputs, width, stride):
            super().__init__()
            self.main = nn.Sequential(
                *convolution(inputs, width, 1), nn.ReLU(True),
                *convolution(width, width, 3, stride), nn.ReLU(True),
                *convolution(width, 4 * width, 1),
            )
            self.shortcut = nn.Identity() if inputs == 4 * width else nn.Sequential(*convolution(inputs, 4 * width, 1, stride))

        def forward(self, x):
            return self.main(x).add_(self.shortcut(x)).relu_()

    layers, inputs = [*convolution(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks, stride in (64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2):
        for block in range(blocks):
            layers.append(Bottleneck(inputs, width, stride if block == 0 else 1))
            inputs = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))


class Server:
    """Serves ResNet-50 in fp16, as a CUDA graph."""

    def __init__(self, batch):
        import torch

        torch.set_grad_enabled(False)
        layout = {"device": DEVICE, "dtype": torch.float16, "memory_format": torch.channels_last}
        # The graph has only the addresses of these two, so they must be kept.
        self.model = resnet50().eval().to(**layout)
        self.images = torch.randn(int(batch), 3, 224, 224).to(**layout)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):  # The libraries can't set themselves up during a capture.
            for _ in range(3):
                self.expected = self.model(self.images)
        torch.cuda.synchronize()
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.answer = self.model(self.images)

    def step(self):
        self.graph.replay()

    def check(self):
        error = (self.answer - self.expected).abs().max().item()
        if not error <= 0.01 * self.expected.abs().max().item():
            raise RuntimeError(f"the answer is wrong by {error}")
        self.answer.zero_()


class Job:
    """Trains 4 transformer layers of width 2048 in bf16, on 16 sequences of 1024."""

    def __init__(self, width=2048, sequences=16, length=1024):
        import torch

        layout = {"device": DEVICE, "dtype": torch.bfloat16}
        layers = [torch.nn.TransformerEncoderLayer(width, 16, 4 * width, dropout=0.0, batch_first=True, **layout) for _ in range(4)]
        self.model = torch.nn.Sequential(*layers)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5)
        self.inputs = torch.randn(sequences, length, width, **layout)
        self.wanted = torch.randn_like(self.inputs)

    def step(self):
        self.optimizer.zero_grad()
        self.loss = (self.model(self.inputs) - self.wanted).square().mean()
        self.loss.backward()
        self.optimizer.step()

    def check(self):
        if not self.loss.isfinite().item():
            raise RuntimeError(f"the loss is {self.loss.item()}")


class Commands:
    def open(self):
        import torch

        self.torch = torch

    def context(self):
        self.torch.zeros(1, device=DEVICE).item()

    def load(self):
        self.work = {"server": Server, "job": Job}[sys.argv[1]](*sys.argv[2:])
        for _ in range(3):
            self.infer(0, 0)

    def infer(self, pause_microseconds, milliseconds):
        """Takes one step after another, until the time is up or there is more input, and reports each one's nanoseconds."""
        latencies, began = [], time.perf_counter_ns()
        while True:
            start = time.perf_counter_ns()
            self.work.step()
            self.torch.cuda.synchronize()
            end = time.perf_counter_ns()
            latencies.append(end - start)
            if end - began >= milliseconds * 1e6 or select.select([0], [], [], pause_microseconds / 1e6)[0]:
                break
        self.work.check()
        return {"latencies": latencies, "elapsed": end - began}

    def wait(self):
        """Waits for queued work, so that no exit comes in the middle of a kernel."""
        if hasattr(self, "torch") and self.torch.cuda.is_initialized():
            self.torch.cuda.synchronize()


def main():
    replies = os.dup(1)
    os.dup2(2, 1)  # What a library prints is no reply.

    def reply(fields):
        data = json.dumps(fields or {}).encode() + b"\n"
        try:
            while data:
                data = data[os.write(replies, data):]
        except BrokenPipeError:
            pass  # The input has ended too.

    commands = Commands()
    reply({})
    for line in open(0, "rb", buffering=0):  # Unbuffered, so that select sees all that is unread.
        if not line.strip():
            continue  # It was sent to stop a command.
        name, *numbers = line.decode().split()
        try:
            reply(getattr(commands, name)(*map(int, numbers)))
        except Exception:
            os.write(2, traceback.format_exc(limit=-1).encode())
            reply({"call": name, "code": -1})
    commands.wait()


if __name__ == "__main__":
    main()
