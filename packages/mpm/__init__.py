"""Capstan's package format: metadata, file trees and .mpm archives."""
