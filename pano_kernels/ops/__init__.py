"""The ops, and what they share: backend choice, registration and access to native code."""
