"""Both methods as their papers define them, on a Llama's weights: one token and one head at a time, in lists."""

import torch


def _rotated(x, position, base):
    half = len(x) // 2
    angle = position * base ** -(torch.arange(half, dtype=torch.float64) / half)
    turned = torch.complex(x[:half].double(), x[half:].double()) * torch.polar(torch.ones_like(angle), angle)
    return torch.cat([turned.real, turned.imag]).float()


class Reference:
    """`held[layer][head]` lists that key head's tokens, oldest first."""

    def __init__(self, model, base=500.0):
        self.model, self.base, self.count = model, base, 0
        config = model.config
        self.size = config.hidden_size // config.num_attention_heads
        self.held = [[[] for _ in range(config.num_key_value_heads)] for _ in model.model.layers]

    def feed(self, ids):
        """The logits of one call's tokens."""
        logits = [self._token(token) for token in ids]
        for tokens in (tokens for layer in self.held for tokens in layer):
            self.after_call(tokens)
        return torch.stack(logits)

    def _token(self, token):
        x = self.model.model.embed_tokens(token)
        for layer, heads in zip(self.model.model.layers, self.held, strict=True):
            attention, normed = layer.self_attn, layer.input_layernorm(x)
            queries = attention.q_proj(normed).view(len(heads), -1, self.size)
            keys, values = (project(normed).view(-1, self.size) for project in (attention.k_proj, attention.v_proj))
            mixed = [self._head(*parts) for parts in zip(heads, queries, keys, values, strict=True)]
            x = x + attention.o_proj(torch.cat(mixed).flatten())
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        self.count += 1
        return self.model.lm_head(self.model.model.norm(x))

    def _head(self, tokens, queries, key, value):
        tokens.append({"key": key, "value": value, "position": self.count, "score": 0.0})
        self.before_attending(tokens)
        positions = self.positions(tokens)
        keys = torch.stack([_rotated(t["key"], p, self.base) for t, p in zip(tokens, positions, strict=True)])
        queries = torch.stack([_rotated(query, positions[-1], self.base) for query in queries])
        weights = (queries @ keys.T / self.size**0.5).softmax(-1)
        for token, weight in zip(tokens, weights.sum(0).tolist(), strict=True):
            token["score"] += weight
        return weights @ torch.stack([token["value"] for token in tokens])

    def positions(self, tokens):
        return range(len(tokens))

    def before_attending(self, tokens):
        pass

    def after_call(self, tokens):
        pass


class Sinks(Reference):
    def __init__(self, model, window, sinks):
        super().__init__(model)
        self.window, self.sinks = window, sinks

    def before_attending(self, tokens):
        if len(tokens) > self.window:
            del tokens[self.sinks]


class HeavyHitters(Reference):
    def __init__(self, model, heavy, recent, rolling=False):
        super().__init__(model)
        self.heavy, self.recent, self.rolling = heavy, recent, rolling

    def positions(self, tokens):
        return range(len(tokens)) if self.rolling else [token["position"] for token in tokens]

    def after_call(self, tokens):
        while len(tokens) > self.heavy + self.recent:
            del tokens[min(range(len(tokens) - self.recent), key=lambda index: tokens[index]["score"])]
