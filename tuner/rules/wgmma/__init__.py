"""The wgmma family (sm_90a): a persistent, warp-specialised kernel that TMA feeds."""

from tuner.rules.wgmma.family import WgmmaFamily

WGMMA = WgmmaFamily()
