import logging.handlers
import sys
from pathlib import Path

import pytest
import torch

sys.path.append(str(Path(__file__).parent))


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch._dynamo.reset()
    torch.manual_seed(0)


@pytest.fixture
def logged():
    """Gives the lines that the back end has logged."""
    logger, handler = logging.getLogger("warmfuse"), logging.handlers.BufferingHandler(capacity=1000)
    logger.addHandler(handler)
    yield lambda: [record.getMessage() for record in handler.buffer]
    logger.removeHandler(handler)
