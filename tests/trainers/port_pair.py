"""One model in Torch and in Paddle: `port_pair.py torch|paddle [seed=N] [WORD...]`.

A word is a mistake of `MISTAKES`, or one of the right variants in `VARIANTS`. Each side starts
from its own framework's weights, so the check needs --same-start.
"""

import sys
from contextlib import nullcontext

import numpy as np

# Each mistake of the Paddle port, with what the check must say of it.
MISTAKES = {
    "layer_norm_epsilon": ("output of `norm`, on agreeing", "epsilon is 1e-05 in the original"),
    "tanh_gelu": ("output of `mlp.1`, on agreeing", "approximate is False in the original"),
    "leaky_slope": ("output of `act`, on agreeing", "negative_slope is 0.2 in the original"),
    "padding_mode": ("output of `conv`, on agreeing", "padding_mode is zeros in the original"),
    "pool_excludes_padding": ("output of `pool`, on agreeing", "count_include_pad is True"),
    "norm_in_eval": ("output of `bn`, on agreeing", "training is True in the original"),
    "dropout_left_on": ("output of `drop`, on agreeing", "Only the port draws random numbers"),
    "channels_last": ("between two modules: the output of `pool` agrees, but the input of `see`",),
    "no_attention_scale": ("between two modules", "the input of `attention.out` does not"),
    "softmax_axis": ("between two modules", "the input of `attention.out` does not"),
    "residual_after_norm": ("between two modules", "the input of `last` does not"),
    "pixel_scale": ("step 1, in the batch",),
    "summed_loss": ("step 1, in the loss",),
    "label_smoothing": ("step 1, in the loss",),
    "detached_branch": ("gradient of `see.", "In the port it gets no gradient"),
    "frozen_weight": ("gradient of `norm.weight`", "it is frozen"),
    "untied_weights": ("gradient of `", "Only the original ties embed.weight and twin.weight"),
    "uncleared_gradients": ("step 2, in the gradient of `head.",),
    "decay_on_norms": ("update of `bn.weight`", "weight decay is 0 in the original, and 0.1"),
    "l2_for_decay": ("update of `conv.weight`", "L2 penalty is 0 in the original, and 0.1"),
    "adam_epsilon": ("update of `conv.weight`", "epsilon is 1e-06 in the original, and 1e-08"),
    "adam_beta2": ("step 2, in the update of `conv.weight`", "beta2 is 0.98 in the original"),
    "group_rate": ("update of `head.weight`", "learning rate is 0.005 in the original"),
    "no_clipping": ("update of `conv.weight`", "Look at clipping"),
    "batch_norm_momentum": ("buffer `bn.running_mean`", "momentum is 0.1 in the original, and 0.9"),
    "late_schedule": ("step 6, in the learning rate",),
    "late_batches": ("step 5, in the batch",),
}
VARIANTS = ("bf16", "dropout", "micro_batches", "other_order", "probe", "stock_norm", "relu")
WIDTH, VOCABULARY, CLASSES, RATE, CLIP, STEPS = 16, 20, 5, 0.01, 0.5, 1500


def batch(step, seed, words):
    random = np.random.RandomState([seed, step + ("late_batches" in words and step >= 5)])
    pixels = random.randint(256, size=(8, 3, 6, 6)).astype("float32")
    tokens = random.randint(VOCABULARY, size=(8, 6))
    labels = np.where(random.rand(8) < 0.7, tokens[:, 0], tokens[:, 1]) % CLASSES
    return pixels / (256 if "pixel_scale" in words else 255), tokens, labels


def rate_factor(step, words):
    return 0.5 if step >= 6 + ("late_schedule" in words) else 1.0


class InTorch:
    def __init__(self, seed, words):
        import torch
        from torch import nn

        class Attention(nn.Module):
            def __init__(self):
                super().__init__()
                self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

            def forward(self, x):
                q, k, v = self.qkv(x).chunk(3, -1)
                if "other_order" in words:  # the same on paper, with other rounding
                    return self.out(nn.functional.scaled_dot_product_attention(q, k, v))
                scores = torch.matmul(q, k.permute(0, 2, 1)) / WIDTH**0.5
                return self.out(torch.matmul(nn.functional.softmax(scores, -1), v))

        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.conv, self.bn = nn.Conv2d(3, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4)
                self.act, self.pool = nn.LeakyReLU(0.2), nn.AvgPool2d(3, 2, 1)
                self.see = nn.Linear(36, WIDTH)
                self.embed, self.twin = (nn.Embedding(VOCABULARY, WIDTH) for _ in range(2))
                self.twin.weight = self.embed.weight
                self.attention, self.norm = Attention(), nn.LayerNorm(WIDTH)
                middle = nn.ReLU() if "relu" in words else nn.GELU()
                self.mlp = nn.Sequential(nn.Linear(WIDTH, 64), middle, nn.Linear(64, WIDTH))
                self.drop = nn.Dropout(0.1 * ("dropout" in words))
                self.last, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, CLASSES)
                nn.init.normal_(self.embed.weight, std=0.1)

            def forward(self, pixels, tokens):
                seen = self.see(self.pool(self.act(self.bn(self.conv(pixels)))).flatten(1))
                x = self.embed(tokens) + self.twin(tokens[:, :1]) + seen.unsqueeze(1)
                x = x + self.attention(x)
                x = x + self.drop(self.mlp(self.norm(x)))
                return self.head(self.last(x).mean(1))

        torch.manual_seed(seed)
        self.torch, self.words, self.model, self.tensor = torch, words, Model(), torch.tensor
        head = self.model.head.weight
        rest = [each for each in self.model.parameters() if each is not head]
        groups = [
            {"params": [each for each in rest if each.ndim > 1]},
            {"params": [each for each in rest if each.ndim == 1], "weight_decay": 0.0},
            {"params": [head], "lr": RATE / 2},
        ]
        self.optimizer = torch.optim.AdamW(groups, RATE, (0.9, 0.98), 1e-6, 0.1)
        self.rates = [group["lr"] for group in self.optimizer.param_groups]

    def autocast(self):
        return self.torch.autocast("cpu", self.torch.bfloat16)

    def loss(self, logits, labels):
        return self.torch.nn.functional.cross_entropy(logits, labels)

    def update(self, step):
        for group, rate in zip(self.optimizer.param_groups, self.rates, strict=True):
            group["lr"] = rate * rate_factor(step, self.words)
        self.torch.nn.utils.clip_grad_norm_(self.model.parameters(), CLIP)
        self.optimizer.step()
        self.optimizer.zero_grad()


class InPaddle:
    def __init__(self, seed, words):
        import paddle
        from paddle import nn

        class UnbiasedBatchNorm2D(nn.BatchNorm2D):
            def forward(self, x):
                kept = self._momentum * self._variance.detach()
                y = super().forward(x)
                if self.training:
                    n = int(x.size) / x.shape[1]
                    self._variance.set_value(kept + (self._variance - kept) * n / (n - 1))
                return y

        class Attention(nn.Layer):
            def __init__(self):
                super().__init__()
                self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

            def forward(self, x):
                q, k, v = self.qkv(x).chunk(3, -1)
                scores = paddle.matmul(q, k.transpose([0, 2, 1]))
                scores = scores if "no_attention_scale" in words else scores / WIDTH**0.5
                shares = nn.functional.softmax(scores, 1 if "softmax_axis" in words else -1)
                return self.out(paddle.matmul(shares, v))

        class Model(nn.Layer):
            def __init__(self):
                super().__init__()
                mode = "reflect" if "padding_mode" in words else "zeros"
                self.conv = nn.Conv2D(3, 4, 3, padding=1, padding_mode=mode, bias_attr=False)
                norm = nn.BatchNorm2D if "stock_norm" in words else UnbiasedBatchNorm2D
                self.bn = norm(4, momentum=0.1 if "batch_norm_momentum" in words else 0.9)
                self.act = nn.LeakyReLU() if "leaky_slope" in words else nn.LeakyReLU(0.2)
                self.pool = nn.AvgPool2D(3, 2, 1, exclusive="pool_excludes_padding" in words)
                self.see = nn.Linear(36, WIDTH)
                self.embed, self.twin = (nn.Embedding(VOCABULARY, WIDTH) for _ in range(2))
                if "untied_weights" not in words:
                    self.twin.weight = self.embed.weight
                self.attention = Attention()
                self.norm = nn.LayerNorm(WIDTH, 1e-6 if "layer_norm_epsilon" in words else 1e-5)
                middle = nn.ReLU() if "relu" in words else nn.GELU("tanh_gelu" in words)
                self.mlp = nn.Sequential(nn.Linear(WIDTH, 64), middle, nn.Linear(64, WIDTH))
                self.drop = nn.Dropout(0.1 * bool({"dropout", "dropout_left_on"} & words))
                self.last, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, CLASSES)

            def forward(self, pixels, tokens):
                maps = self.pool(self.act(self.bn(self.conv(pixels))))
                maps = maps.transpose([0, 2, 3, 1]) if "channels_last" in words else maps
                seen = self.see(maps.flatten(1))
                seen = seen.detach() if "detached_branch" in words else seen
                x = self.embed(tokens) + self.twin(tokens[:, :1]) + seen.unsqueeze(1)
                x = x + self.attention(x)
                normed = self.norm(x)
                x = (normed if "residual_after_norm" in words else x) + self.drop(self.mlp(normed))
                return self.head(self.last(x).mean(1))

        paddle.seed(seed)
        self.paddle, self.words, self.model, self.tensor = paddle, words, Model(), paddle.to_tensor
        if "norm_in_eval" in words:
            self.model.bn.eval()
        self.model.norm.weight.stop_gradient = "frozen_weight" in words
        head, parameters = self.model.head.weight, self.model.parameters()
        decayed = {each.name for each in parameters if each.ndim > 1 or "decay_on_norms" in words}
        settings = {
            "beta2": 0.999 if "adam_beta2" in words else 0.98,
            "epsilon": 1e-8 if "adam_epsilon" in words else 1e-6,
            "weight_decay": 0.1,
            "grad_clip": None if "no_clipping" in words else nn.ClipGradByGlobalNorm(CLIP),
        }
        # Paddle's rate of a parameter is a factor. Its groups would each be clipped on their own.
        head.optimize_attr["learning_rate"] = RATE / 2 if "group_rate" in words else 0.5
        if "l2_for_decay" in words:
            self.optimizer = paddle.optimizer.Adam(RATE, parameters=parameters, **settings)
        else:
            settings["apply_decay_param_fun"] = decayed.__contains__
            self.optimizer = paddle.optimizer.AdamW(RATE, parameters=parameters, **settings)

    def autocast(self):
        return self.paddle.amp.auto_cast(dtype="bfloat16")

    def loss(self, logits, labels):
        return self.paddle.nn.functional.cross_entropy(
            logits,
            labels,
            reduction="sum" if "summed_loss" in self.words else "mean",
            label_smoothing=0.1 * ("label_smoothing" in self.words),
        )

    def update(self, step):
        self.optimizer.set_lr(RATE * rate_factor(step, self.words))
        self.optimizer.step()
        if "uncleared_gradients" not in self.words:
            self.optimizer.clear_grad()


def main(framework, *arguments):
    words = {each for each in arguments if "=" not in each}
    assert words <= {*MISTAKES, *VARIANTS}, words
    seed = int(dict(each.split("=") for each in arguments if "=" in each).get("seed", 0))
    side = {"torch": InTorch, "paddle": InPaddle}[framework](seed, words)
    passes = 2 if "micro_batches" in words else 1
    for step in range(1, STEPS + 1):
        pixels, tokens, labels = map(side.tensor, batch(step, seed, words))
        for _ in range(passes):
            with side.autocast() if "bf16" in words else nullcontext():
                loss = side.loss(side.model(pixels, tokens), labels)
            (loss / passes).backward()
        side.update(step)
        if "probe" in words:
            from sameloss import probe

            probe.step(step, loss=loss)


if __name__ == "__main__":
    main(*sys.argv[1:])
