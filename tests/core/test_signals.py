import signal

import pytest

from tests.support.alarms import interrupt_each_step
from warmpix.core.signals import Deferred


@pytest.mark.parametrize("beside", [(), (signal.SIGUSR2,)])
def test_handlers_are_back_after_one_raises_at_any_step(beside):
    def work():
        with Deferred():
            pass

    assert interrupt_each_step(work, beside) > 10
