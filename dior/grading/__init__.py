"""Using a trained model: prediction, calibration, explanation and the test report."""
