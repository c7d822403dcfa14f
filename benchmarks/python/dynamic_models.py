"""Models whose batches never repeat, each written once for warmfuse and PyTorch, and again batched by hand."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

Tensor = Any
State = tuple[Tensor, Tensor]


@dataclass
class Model:
    """Each library draws the same batches and starts from the same weights, so their losses agree."""

    lib: Any
    batch: int
    width: int
    stretch: int

    def __post_init__(self) -> None:
        self.F = self.lib.nn.functional
        self.draw = random.Random(0)
        self.numbers = np.random.default_rng(0)
        self.parameters: list[Tensor] = []
        self.create()

    def parameter(self, *shape: int) -> Tensor:
        values = self.numbers.normal(0, 0.1, shape).astype(np.float32)
        self.parameters.append(self.lib.nn.Parameter(self.lib.from_numpy(values)))
        return self.parameters[-1]

    def layer(self, inputs: int, outputs: int) -> Callable[[Tensor], Tensor]:
        weight, bias = self.parameter(outputs, inputs), self.parameter(outputs)
        return lambda x: self.F.linear(x, weight, bias)

    def table(self, rows: int, width: int) -> Callable[[Any], Tensor]:
        weight = self.parameter(rows, width)
        return lambda ids: self.F.embedding(self.lib.as_tensor(ids), weight)

    def indices(self, bound: int, count: int) -> list[int]:
        return [self.draw.randrange(bound) for _ in range(count)]

    def create(self) -> None:
        raise NotImplementedError

    def example(self) -> Any:
        raise NotImplementedError

    def plainly(self, examples: list[Any]) -> Tensor:
        """The loss, as one would first write it."""
        raise NotImplementedError

    def by_hand(self, examples: list[Any]) -> Tensor:
        """The same loss, as an expert would write it for PyTorch."""
        raise NotImplementedError


class Trees(Model):
    """A Tree-LSTM classifies binary trees of 5 to 35 words."""

    def create(self) -> None:
        self.words = self.table(2000, self.width)
        self.gates = self.layer(2 * self.width, 5 * self.width)
        self.head = self.layer(self.width, 5)

    def example(self) -> Any:
        def tree(leaves: int) -> Any:
            if leaves == 1:
                return self.draw.randrange(2000)
            left = self.draw.randrange(1, leaves)
            return tree(left), tree(leaves - left)

        return tree(self.stretch * self.draw.randint(5, 35)), self.draw.randrange(5)

    def leaf(self, words: list[int]) -> State:
        c = self.words(words)
        return c.tanh(), c

    def join(self, left: State, right: State) -> State:
        i, u, f, g, o = self.gates(self.lib.cat([left[0], right[0]], 1)).chunk(5, 1)
        c = i.sigmoid() * u.tanh() + f.sigmoid() * left[1] + g.sigmoid() * right[1]
        return o.sigmoid() * c.tanh(), c

    def loss(self, roots: Tensor, examples: list[Any]) -> Tensor:
        return self.F.cross_entropy(self.head(roots), self.lib.tensor([label for _, label in examples]))

    def plainly(self, examples: list[Any]) -> Tensor:
        def encode(node: Any) -> State:
            return self.leaf([node]) if isinstance(node, int) else self.join(encode(node[0]), encode(node[1]))

        return self.loss(self.lib.cat([encode(tree)[0] for tree, _ in examples]), examples)

    def by_hand(self, examples: list[Any]) -> Tensor:
        levels: list[list[Any]] = [[]]

        def place(node: Any) -> tuple[int, int]:
            entry = node if isinstance(node, int) else (place(node[0]), place(node[1]))
            level = 0 if isinstance(entry, int) else 1 + max(entry)[0]
            levels.extend([] for _ in range(level + 1 - len(levels)))
            levels[level].append(entry)
            return level, len(levels[level]) - 1

        roots = [place(tree) for tree, _ in examples]
        starts = np.cumsum([0, *map(len, levels)]).tolist()

        def rows(places: Any) -> State:
            index = self.lib.tensor([starts[level] + at for level, at in places])
            return h.index_select(0, index), c.index_select(0, index)

        h, c = self.leaf(levels[0])
        for level in levels[1:]:
            new = self.join(rows(pair[0] for pair in level), rows(pair[1] for pair in level))
            h, c = self.lib.cat([h, new[0]]), self.lib.cat([c, new[1]])
        return self.loss(rows(roots)[0], examples)


class BiLstm:
    """Two LSTMs that read a sequence from either end. The parameters are in the order of torch.nn.LSTM."""

    def __init__(self, model: Model, inputs: int, width: int) -> None:
        self.lib, self.width = model.lib, width
        shapes = (4 * width, inputs), (4 * width, width), (4 * width,)
        self.directions = [[model.parameter(*shape) for shape in shapes] for _ in range(2)]

    def one_way(self, direction: int, xs: list[Tensor]) -> list[Tensor]:
        linear = self.lib.nn.functional.linear
        for_input, for_state, bias = self.directions[direction]
        h = c = self.lib.zeros(1, self.width)
        states = []
        for x in xs:
            i, f, g, o = (linear(x, for_input, bias) + linear(h, for_state)).chunk(4, 1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * c.tanh()
            states.append(h)
        return states

    def plainly(self, xs: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        return self.one_way(0, xs), self.one_way(1, xs[::-1])[::-1]

    def packed(self, rows: Tensor, lengths: list[int]) -> State:
        """PyTorch's own LSTM on sequences that lie end to end: each row's states, and each sequence's last."""
        torch = self.lib
        order = np.argsort(lengths, kind="stable")[::-1]
        starts, sorted_lengths = np.cumsum([0, *lengths])[order], np.array(lengths)[order]
        steps = [starts[sorted_lengths > t] + t for t in range(sorted_lengths[0])]
        places = np.concatenate(steps)
        weights = [w for direction in self.directions for w in (*direction, torch.zeros(4 * self.width))]
        zeros = torch.zeros(2, len(lengths), self.width)
        sizes = torch.tensor([len(step) for step in steps])
        states, last, _ = torch.lstm(rows[places], sizes, (zeros, zeros), weights, True, 1, 0.0, True, True)
        return states[np.argsort(places)], torch.cat(last.unbind(), 1)[np.argsort(order)]


class Tagger(Model):
    """A BiLSTM tags sentences of 5 to 35 words. One word in six is rare, and is read by a BiLSTM over its letters."""

    def create(self) -> None:
        self.words, self.letters = self.table(2000, self.width), self.table(80, 32)
        self.speller = BiLstm(self, 32, self.width // 2)
        self.reader = BiLstm(self, self.width, self.width // 2)
        self.head = self.layer(self.width, 17)

    def example(self) -> Any:
        def word() -> int | list[int]:
            rare = self.draw.randrange(6) == 0
            return self.indices(80, self.draw.randint(3, 10)) if rare else self.draw.randrange(2000)

        length = self.stretch * self.draw.randint(5, 35)
        return [word() for _ in range(length)], self.indices(17, length)

    def plainly(self, examples: list[Any]) -> Tensor:
        def embed(word: int | list[int]) -> Tensor:
            if isinstance(word, int):
                return self.words([word])
            onward, back = self.speller.plainly([self.letters([letter]) for letter in word])
            return self.lib.cat([onward[-1], back[0]], 1)

        def loss(words: list[Any], tags: list[int]) -> Tensor:
            onward, back = self.reader.plainly([embed(word) for word in words])
            states = self.lib.cat([self.lib.cat(onward), self.lib.cat(back)], 1)
            return self.F.cross_entropy(self.head(states), self.lib.tensor(tags), reduction="sum")

        return sum(loss(*example) for example in examples) / len(examples)

    def by_hand(self, examples: list[Any]) -> Tensor:
        words = [word for sentence, _ in examples for word in sentence]
        rare = [i for i, word in enumerate(words) if isinstance(word, list)]
        rows = self.words([word if isinstance(word, int) else 0 for word in words])
        if rare:
            letters = self.letters([letter for i in rare for letter in words[i]])
            spelt = self.speller.packed(letters, [len(words[i]) for i in rare])[1]
            rows = rows.index_copy(0, self.lib.tensor(rare), spelt)
        states = self.reader.packed(rows, [len(tags) for _, tags in examples])[0]
        tags = self.lib.tensor([tag for _, sentence in examples for tag in sentence])
        return self.F.cross_entropy(self.head(states), tags, reduction="sum") / len(examples)


class Graphs(Model):
    """Three rounds of message passing classify graphs of 8 to 30 nodes, about the size of small molecules."""

    def create(self) -> None:
        self.atoms = self.table(20, self.width)
        self.rounds = [(self.layer(self.width, self.width), self.layer(2 * self.width, self.width)) for _ in range(3)]
        self.head = self.layer(self.width, 2)

    def example(self) -> Any:
        nodes = self.draw.randint(8, 30)
        ends = list(range(1, nodes)) + self.indices(nodes, 2)
        others = [self.draw.randrange(end) for end in range(1, nodes)] + self.indices(nodes, 2)
        return self.indices(20, nodes), ends + others, others + ends, self.draw.randrange(2)

    def pass_messages(self, atoms: list[int], senders: list[int], receivers: list[int]) -> Tensor:
        h, sources, targets = self.atoms(atoms), self.lib.tensor(senders), self.lib.tensor(receivers)
        for message, update in self.rounds:
            arrived = self.lib.zeros_like(h).index_add(0, targets, message(h).relu().index_select(0, sources))
            h = update(self.lib.cat([h, arrived], 1)).tanh()
        return h

    def loss(self, means: Tensor, examples: list[Any]) -> Tensor:
        return self.F.cross_entropy(self.head(means), self.lib.tensor([graph[3] for graph in examples]))

    def plainly(self, examples: list[Any]) -> Tensor:
        return self.loss(self.lib.stack([self.pass_messages(*graph[:3]).mean(0) for graph in examples]), examples)

    def by_hand(self, examples: list[Any]) -> Tensor:
        atoms, senders, receivers, owners = [], [], [], []
        for number, graph in enumerate(examples):
            senders += [len(atoms) + node for node in graph[1]]
            receivers += [len(atoms) + node for node in graph[2]]
            owners += [number] * len(graph[0])
            atoms += graph[0]
        h = self.pass_messages(atoms, senders, receivers)
        sums = self.lib.zeros(len(examples), self.width).index_add(0, self.lib.tensor(owners), h)
        return self.loss(sums / self.lib.tensor([[len(graph[0])] for graph in examples]), examples)


class Decoder(Model):
    """A GRU writes 20 tokens. Before each, a coin decides whether it reads the right token or its own last guess."""

    def create(self) -> None:
        self.tokens = self.table(500, self.width)
        self.from_input, self.from_state = (self.layer(self.width, 3 * self.width) for _ in range(2))
        self.head = self.layer(self.width, 500)

    def example(self) -> Any:
        return self.indices(500, 21), [self.draw.random() < 0.5 for _ in range(20)]

    def cell(self, tokens: Tensor, h: Tensor) -> Tensor:
        r, z, n = self.from_input(self.tokens(tokens)).chunk(3, 1)
        hr, hz, hn = self.from_state(h).chunk(3, 1)
        return self.lib.lerp((n + (r + hr).sigmoid() * hn).tanh(), h, (z + hz).sigmoid())

    def plainly(self, examples: list[Any]) -> Tensor:
        targets, coins = self.lib.tensor([tokens for tokens, _ in examples]), examples[0][1]
        h, read, loss = self.lib.zeros(len(examples), self.width), targets[:, 0], 0
        for t, forced in enumerate(coins, 1):
            h = self.cell(read, h)
            logits = self.head(h)
            loss = loss + self.F.cross_entropy(logits, targets[:, t])
            read = targets[:, t] if forced else logits.argmax(1)
        return loss / len(coins)

    def by_hand(self, examples: list[Any]) -> Tensor:
        """The batch is there already. What is left to save is to take one loss."""
        targets, coins = self.lib.tensor([tokens for tokens, _ in examples]).t(), examples[0][1]
        h, read, logits = self.lib.zeros(len(examples), self.width), targets[0], []
        for t, forced in enumerate(coins, 1):
            h = self.cell(read, h)
            logits.append(self.head(h))
            read = targets[t] if forced else logits[-1].argmax(1)
        return self.F.cross_entropy(self.lib.cat(logits), targets[1:].flatten())


class Experts(Model):
    """Two layers tag sentences of 20 words. In each, a router sends every word to two of eight feed-forward experts."""

    count, chosen = 8, 2

    def create(self) -> None:
        self.words = self.table(2000, self.width)
        shapes = (self.count, self.width, 2 * self.width), (self.count, 2 * self.width, self.width)
        self.layers = [(self.layer(self.width, self.count), *(self.parameter(*s) for s in shapes)) for _ in range(2)]
        self.head = self.layer(self.width, 17)

    def example(self) -> Any:
        return self.indices(2000, 20), self.indices(17, 20)

    def loss(self, examples: list[Any], add_answers: Callable[..., Tensor]) -> Tensor:
        h = self.words([word for words, _ in examples for word in words])
        for router, up, down in self.layers:
            scores, experts = router(h).topk(self.chosen)
            h = add_answers(h, experts.flatten(), scores.softmax(1).reshape(-1, 1), up, down)
        return self.F.cross_entropy(self.head(h), self.lib.tensor([tag for _, tags in examples for tag in tags]))

    def plainly(self, examples: list[Any]) -> Tensor:
        def add_answers(h: Tensor, experts: Tensor, weights: Tensor, up: Tensor, down: Tensor) -> Tensor:
            result = h
            for expert, (first, second) in enumerate(zip(up.unbind(), down.unbind(), strict=True)):
                choices = (experts == expert).nonzero().flatten()
                rows = choices // self.chosen
                answers = self.F.silu(h.index_select(0, rows) @ first) @ second
                result = result.index_add(0, rows, answers * weights.index_select(0, choices))
            return result

        return self.loss(examples, add_answers)

    def by_hand(self, examples: list[Any]) -> Tensor:
        def add_answers(h: Tensor, experts: Tensor, weights: Tensor, up: Tensor, down: Tensor) -> Tensor:
            choices = experts.argsort()
            rows = choices // self.chosen
            ends = (experts <= self.lib.arange(self.count).unsqueeze(1)).sum(1).to(self.lib.int32)
            hidden = self.F.silu(self.F.grouped_mm(h.index_select(0, rows), up, offs=ends))
            return h.index_add(0, rows, self.F.grouped_mm(hidden, down, offs=ends) * weights.index_select(0, choices))

        return self.loss(examples, add_answers)


class GroupedExperts(Experts):
    """The same, where every system has the experts as grouped matmuls."""

    plainly = Experts.by_hand


class Wanderer(Model):
    """A batch goes through 200 ops that are drawn anew at each step, so not even short runs of them come back."""

    def create(self) -> None:
        self.inputs = self.lib.tensor(self.numbers.normal(0, 1, (self.batch, self.width)).astype(np.float32))
        scale, shift = self.parameter(self.width), self.parameter(self.width)
        self.ops = [self.layer(self.width, self.width), self.lib.tanh, self.lib.sigmoid, self.lib.sin, self.F.softplus]
        self.ops += [lambda x: x * (scale + 1), lambda x: x + shift, lambda x: x - x.mean(1, keepdim=True)]

    def example(self) -> Any:
        return self.indices(len(self.ops), 200)

    def plainly(self, examples: list[Any]) -> Tensor:
        x = self.inputs
        for op in examples[0]:
            x = self.ops[op](x)
        return x.square().mean()

    by_hand = plainly


MODELS = {
    "trees": Trees,
    "tagger": Tagger,
    "graphs": Graphs,
    "decoder": Decoder,
    "experts": Experts,
    "grouped": GroupedExperts,
    "wanderer": Wanderer,
}
