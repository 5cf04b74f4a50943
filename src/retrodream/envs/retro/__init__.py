"""Environment families that run in stable-retro's emulators. Importing this package does not load stable-retro."""

AIRSTRIKER_GAME = "Airstriker-Genesis-v0"
SONIC_GAMES = {
    "sonic1": "SonicTheHedgehog-Genesis-v0",
    "sonic2": "SonicTheHedgehog2-Genesis-v0",
    "sonic3k": "SonicAndKnuckles3-Genesis-v0",
}
