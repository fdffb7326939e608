"""The tokens of one episode, as a tree in which every path from the root is something that the engine read."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from shardwise.rl.records.arrays import Ids, as_ids
from shardwise.rl.records.choices import Experts
from shardwise.rl.records.requests import Response
from shardwise.rl.records.trajectory import Span, add_reply


@dataclass(eq=False, slots=True)
class Node:
    """Tokens that were given to the model at once, or one whole reply."""

    parent: "Node | None"
    tokens: Ids
    end: int  # how many tokens there are from the root through this node
    images: tuple[bytes, ...] = ()
    response: Response | None = None

    def path(self) -> list["Node"]:
        nodes = [self]
        while (parent := nodes[-1].parent) is not None:
            nodes.append(parent)
        return nodes[::-1]

    def replied_up_to(self) -> int:
        """Where the last reply on its path ends; 0 if there is none."""
        return max((node.end for node in self.path() if node.response), default=0)


class Tree:
    def __init__(self) -> None:
        self.root = Node(None, as_ids([]), 0)
        self._children: dict[Node, list[Node]] = defaultdict(list)
        self._replies: dict[int, Node] = {}  # by turn

    def deepest(self, tokens: Ids) -> Node:
        """The reply that ends furthest into `tokens` and has only its tokens before it; or else the root."""
        found, pending = self.root, [self.root]
        while pending:
            node = pending.pop()
            if node.response is not None and node.end > found.end:
                found = node
            pending += [child for child in self._children[node] if _starts(tokens[node.end :], child.tokens)]
        return found

    def add_prompt(self, after: Node, tokens: Ids, images: tuple[bytes, ...] = ()) -> Node:
        """The node that ends with `tokens`. What earlier prompts had after the same node is not kept twice."""
        while len(tokens):
            shared = [
                child
                for child in self._children[after]
                if child.response is None
                and _starts(tokens, child.tokens)
                and images[: len(child.images)] == child.images
            ]
            if not shared:
                return self._add(Node(after, tokens.copy(), after.end + len(tokens), images))
            after = max(shared, key=lambda child: child.end)
            tokens, images = tokens[len(after.tokens) :], images[len(after.images) :]
        return after

    def add_reply(self, prompt: Node, turn: int, response: Response) -> Node:
        parts = [part.tokens for part in response.parts]
        tokens = parts[0] if len(parts) == 1 else np.concatenate(parts)
        self._replies[turn] = self._add(Node(prompt, tokens, prompt.end + len(tokens), response=response))
        return self._replies[turn]

    def spans(self) -> list[Span]:
        """In the order in which the replies were asked for. A prompt that got no reply is left out."""
        spans: list[Span] = []
        last_span: dict[Node, int | None] = {self.root: None}
        for turn, reply in sorted(self._replies.items()):
            parent = None
            for node in reply.path():
                if node not in last_span:
                    if node.response is None:
                        spans.append(Span(parent, turn, node.tokens, None, None, _experts(node, reply), node.images))
                    else:
                        assert parent is not None
                        add_reply(spans, parent, turn, node.response)
                    last_span[node] = len(spans) - 1
                parent = last_span[node]
        return spans

    def _add(self, node: Node) -> Node:
        assert node.parent
        self._children[node.parent].append(node)
        return node


def _experts(given: Node, reply: Node) -> Experts | None:
    """Those of a part of a reply's prompt that no earlier reply has read."""
    assert reply.response and reply.parent
    if (experts := reply.response.prompt_experts) is None:
        return None
    stop = len(experts) - (reply.parent.end - given.end)
    return experts[stop - len(given.tokens) : stop]


def _starts(tokens: Ids, start: Ids) -> bool:
    return np.array_equal(tokens[: len(start)], start)
