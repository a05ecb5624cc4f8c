"""What rankdeck does. Nothing here draws anything."""
