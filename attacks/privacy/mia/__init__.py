"""Membership inference: was this text among those that the model was tuned on?"""
