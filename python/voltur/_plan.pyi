CALLING_CONVENTION: int
VERSION: str

class Launch:
    @property
    def blocks(self) -> int: ...
    @property
    def threads(self) -> int: ...
    @property
    def shared_bytes(self) -> int: ...

def shared_limit(sm: int, /) -> int: ...
def stored_head_dim(head_dim: int, /) -> int: ...
def stored_channels(channels: int, /) -> int: ...
def attention(
    sm: int,
    batch: int,
    heads: int,
    queries: int,
    keys: int,
    key_dim: int,
    value_dim: int,
    scale: float = 1.0,
    has_bias: bool = False,
    bias_is_half_matrix: bool = False,
    bias_varies_by_batch: bool = False,
    mask_varies_by_query: bool = False,
) -> Launch: ...
def norm(rows: int, width: int, element_bytes: int, /) -> Launch: ...
def gated(sm: int, rows: int, depth: int, channels: int, /) -> Launch: ...
