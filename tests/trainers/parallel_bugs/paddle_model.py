"""The same tiny language model in Paddle, and its training in one process."""

import paddle
import recipe
from paddle import nn
from paddle.nn import functional
from recipe import HEAD_WIDTH, IGNORED, INNER, LAYERS, LENGTH, VOCABULARY, WIDTH


def linear(inputs, outputs, has_bias):
    return nn.Linear(inputs, outputs, bias_attr=None if has_bias else False)


class Attention(nn.Layer):
    def __init__(self, column, row, sequence_first):
        super().__init__()
        self.query, self.key, self.value = (column(WIDTH, WIDTH, has_bias=False) for _ in range(3))
        self.out = row(WIDTH, WIDTH, has_bias=False)
        # The orders of axes that lead to [batch, head, position, width], and back.
        self.there = [1, 2, 0, 3] if sequence_first else [0, 2, 1, 3]
        self.back = [2, 0, 1, 3] if sequence_first else [0, 2, 1, 3]

    def forward(self, x):
        query, key, value = (
            projection(x).reshape([0, 0, -1, HEAD_WIDTH]).transpose(self.there)
            for projection in (self.query, self.key, self.value)
        )
        scores = paddle.matmul(rotate(query), rotate(key), transpose_y=True) * HEAD_WIDTH**-0.5
        future = paddle.full([LENGTH, LENGTH], -1e9).triu(1)
        mixed = functional.softmax(scores + future) @ value
        return self.out(mixed.transpose(self.back).flatten(2))


def rotate(x):
    cos, sin = map(paddle.to_tensor, recipe.rotary_tables(0, LENGTH))
    first, second = x.chunk(2, -1)
    return x * cos + paddle.concat([-second, first], -1) * sin


class Mlp(nn.Layer):
    def __init__(self, column, row):
        super().__init__()
        self.gate, self.up = (column(WIDTH, INNER, has_bias=False) for _ in range(2))
        self.down = row(INNER, WIDTH, has_bias=True)

    def forward(self, x):
        return self.down(functional.silu(self.gate(x)) * self.up(x))


class Block(nn.Layer):
    """Paddle cannot multiply in bfloat16 on a CPU, so `bf16` is only the type of the output."""

    def __init__(self, bf16, column=linear, row=linear, sequence_first=False):
        super().__init__()
        self.output_type = "bfloat16" if bf16 else "float32"
        self.attention_norm = nn.LayerNorm(WIDTH)
        self.attention = Attention(column, row, sequence_first)
        self.mlp_norm, self.mlp = nn.LayerNorm(WIDTH), Mlp(column, row)

    def forward(self, x):
        x = x.astype("float32")
        x = x + self.attention(self.attention_norm(x))
        return (x + self.mlp(self.mlp_norm(x))).astype(self.output_type)


class FinalNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.astype("float32"))


class TiedHead(nn.Layer):
    def __init__(self, weight=None):
        super().__init__()
        self.weight = self.create_parameter([VOCABULARY, WIDTH]) if weight is None else weight

    def forward(self, x):
        return paddle.matmul(x, self.weight, transpose_y=True)


class Model(nn.Layer):
    def __init__(self, options, **layers):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(*(Block(options.bf16, **layers) for _ in range(LAYERS)))
        self.norm = FinalNorm(WIDTH)
        is_tied = options.model == "tied"
        self.head = TiedHead(self.embed.weight) if is_tied else linear(WIDTH, VOCABULARY, False)

    def forward(self, tokens):
        return self.head(self.norm(self.blocks(self.embed(tokens))))


def summed_loss(logits, labels):
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")


def count(labels):
    return int((labels != IGNORED).sum())


class OneProcess:
    """The reference. Each layout overrides what it does otherwise."""

    BUGS = ()

    def __init__(self, options, rank):
        self.options, self.bug, self.rank = options, options.bug, rank
        self.model = self.build()
        self.load()
        self.optimizer = paddle.optimizer.AdamW(
            recipe.RATE,
            parameters=self.model.parameters(),
            weight_decay=recipe.DECAY,
            grad_clip=nn.ClipGradByGlobalNorm(recipe.CLIP),
        )
        self.wrap()

    def build(self):
        return Model(self.options)

    def wrap(self):
        """Put the model and the optimizer into the layout's wrappers."""

    def load(self):
        weights = recipe.starting_weights(self.options)
        tables = ["embed.weight", *(["head.weight"] if self.options.model == "tied" else [])]
        for name, parameter in self.model.named_parameters():
            name = self.stored_name(name)
            whole = weights[name] if name in tables else weights[name].T
            parameter.set_value(recipe.own_part(whole, parameter.shape, self.rank))

    def stored_name(self, name):
        return name

    def batch(self, step):
        return recipe.global_batch(self.options.seed, step, self.options.seed)

    def train(self, tokens, labels):
        loss = self.backward(tokens, labels)
        self.optimizer.step()
        self.optimizer.clear_grad()
        return loss

    def backward(self, tokens, labels):
        """Leave the gradients in the model, and return the global batch's mean loss."""
        loss = summed_loss(self.model(tokens), labels) / count(labels)
        loss.backward()
        return loss.item()
