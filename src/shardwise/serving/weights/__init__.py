"""Where new weights go in one vLLM worker's model. There are three ways, and the first that works is taken.

1. `planned`: the worker's own boxes, to where vLLM's load plan says. vLLM has one from 0.34 on.
2. `traced`: its own boxes, to where its loading code was seen to put them.
3. `whole`: whole tensors through `load_weights`, for a model whose loading code does more than copy.
"""
