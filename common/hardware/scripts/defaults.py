"""Makes the chosen devices the default for whatever Keras code runs next."""

from common.base.backend import tf
from common.base.settings.devices import DeviceSettings
from common.hardware import connect
from common.hardware.hardware import Hardware


def apply(settings: DeviceSettings, source: bytes = b"") -> Hardware:
    hardware = connect.connect(settings)
    if not hardware.alone:
        tf.distribute.experimental_set_strategy(hardware.strategy)
    return hardware
