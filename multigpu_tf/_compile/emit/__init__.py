"""From planned nodes to each device's ops."""
