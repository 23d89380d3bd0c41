"""The containers that several formats share: zip, pickle and YAML."""
