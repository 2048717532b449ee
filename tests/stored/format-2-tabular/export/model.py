"""A network that neuroevo evolved. It needs torch and safetensors, and the other files in its directory.

    from model import load
    load().predict(rows)  # a list of dictionaries, or a DataFrame
"""

import csv
import io
import json
import re
import sys
from collections.abc import Callable
from datetime import datetime
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, device, nn  # noqa: F401

aten, inf = torch.ops.aten, torch.inf


def run_network(weights, inputs):
    """Return the network's outputs for a batch of preprocessed inputs."""
    new_zeros = aten.new_zeros(torch.tensor([1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0], dtype=torch.float32, device=inputs.device), [1], pin_memory = False)
    cat = aten.cat([new_zeros, weights['members.0.inputs.knots']])
    index_select = aten.index_select(cat, 0, torch.tensor([0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31, 32, 33, 34, 35, 36, 37, 38, 39, 40, 41, 42, 43, 44, 45, 46, 47, 48, 49, 50, 51, 52, 53, 54, 55, 56, 57, 58, 59, 60, 61, 62, 63, 64, 65, 66, 67], dtype=torch.int64, device=inputs.device))
    index_select_1 = aten.index_select(cat, 0, torch.tensor([0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31, 32, 33, 34, 35, 36, 37, 38, 39, 40, 41, 42, 43, 44, 45, 46, 47, 48, 49, 50, 51, 52, 53, 54, 55, 56, 57, 58, 59, 60, 61, 62, 63, 64, 65, 66, 67], dtype=torch.int64, device=inputs.device))
    sub = torch.ops.aten.sub.Tensor(index_select_1, index_select)
    eq = torch.ops.aten.eq.Tensor(torch.tensor([0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31, 32, 33, 34, 35, 36, 37, 38, 39, 40, 41, 42, 43, 44, 45, 46, 47, 48, 49, 50, 51, 52, 53, 54, 55, 56, 57, 58, 59, 60, 61, 62, 63, 64, 65, 66, 67], dtype=torch.int64, device=inputs.device), torch.tensor([0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31, 32, 33, 34, 35, 36, 37, 38, 39, 40, 41, 42, 43, 44, 45, 46, 47, 48, 49, 50, 51, 52, 53, 54, 55, 56, 57, 58, 59, 60, 61, 62, 63, 64, 65, 66, 67], dtype=torch.int64, device=inputs.device))
    add = torch.ops.aten.add.Tensor(sub, eq)
    div = torch.ops.aten.div.Tensor(torch.tensor([1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0], dtype=torch.float32, device=inputs.device), add)
    div_1 = torch.ops.aten.div.Tensor(torch.tensor([0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5], dtype=torch.float32, device=inputs.device), div)
    sub_1 = torch.ops.aten.sub.Tensor(index_select, div_1)
    numpy_t = aten.numpy_T(inputs)
    contiguous = aten.contiguous(numpy_t)
    index_select_2 = aten.index_select(contiguous, 0, torch.tensor([0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 5, 4, 3, 7, 9, 8, 10, 7, 10, 6, 7, 7, 8, 7, 6, 10, 8, 7, 9, 6, 8, 8, 7, 8, 7, 6, 7, 8, 6, 9, 8, 6, 6, 7, 6], dtype=torch.int64, device=inputs.device))
    unsqueeze = aten.unsqueeze(sub_1, 1)
    sub_ = torch.ops.aten.sub_.Tensor(index_select_2, unsqueeze)
    unsqueeze_1 = aten.unsqueeze(div, 1)
    mul_ = torch.ops.aten.mul_.Tensor(sub_, unsqueeze_1)
    unsqueeze_2 = aten.unsqueeze(torch.tensor([-3.0000000054977558e+38, -3.0000000054977558e+38, -3.0000000054977558e+38, -3.0000000054977558e+38, -3.0000000054977558e+38, -3.0000000054977558e+38, -3.0000000054977558e+38, -3.0000000054977558e+38, -3.0000000054977558e+38, -3.0000000054977558e+38, -3.0000000054977558e+38, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0], dtype=torch.float32, device=inputs.device), 1)
    clamp_min_ = torch.ops.aten.clamp_min_.Tensor(mul_, unsqueeze_2)
    unsqueeze_3 = aten.unsqueeze(torch.tensor([3.0000000054977558e+38, 3.0000000054977558e+38, 3.0000000054977558e+38, 3.0000000054977558e+38, 3.0000000054977558e+38, 3.0000000054977558e+38, 3.0000000054977558e+38, 3.0000000054977558e+38, 3.0000000054977558e+38, 3.0000000054977558e+38, 3.0000000054977558e+38, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0], dtype=torch.float32, device=inputs.device), 1)
    clamp_max_ = torch.ops.aten.clamp_max_.Tensor(clamp_min_, unsqueeze_3)
    slice_1 = torch.ops.aten.slice.Tensor(clamp_max_, 0, 0, 78)
    numpy_t_1 = aten.numpy_T(slice_1)
    linear = aten.linear(numpy_t_1, weights['members.0.body.0.linear.weight'], weights['members.0.body.0.linear.bias'])
    relu = aten.relu(linear)
    dropout = aten.dropout(relu, 0.2, False)
    linear_1 = aten.linear(dropout, weights['members.0.body.1.linear.weight'], weights['members.0.body.1.linear.bias'])
    relu_1 = aten.relu(linear_1)
    dropout_1 = aten.dropout(relu_1, 0.2, False)
    linear_2 = aten.linear(dropout_1, weights['members.0.body.2.linear.weight'], weights['members.0.body.2.linear.bias'])
    new_zeros_1 = aten.new_zeros(torch.tensor([1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0], dtype=torch.float32, device=inputs.device), [1], pin_memory = False)
    cat_1 = aten.cat([new_zeros_1, weights['members.1.inputs.knots']])
    index_select_3 = aten.index_select(cat_1, 0, torch.tensor([0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31, 32, 34, 35, 36, 37, 38, 39, 40, 41, 43, 44, 45, 46, 47, 48, 49, 50, 52, 53, 54, 55, 56, 57, 58, 59, 60, 61, 62, 63, 64, 65, 66, 67, 68, 69, 70, 71, 72, 73, 74, 75, 76, 77, 78, 79, 80, 81, 82, 83, 84, 85, 86, 87, 88, 89, 90, 91, 92, 93, 94, 95, 96, 97, 98, 99, 100, 101, 102, 103, 104, 105, 106, 107, 108, 109, 110, 111, 112, 113, 114, 115, 116, 117, 118], dtype=torch.int64, device=inputs.device))
    index_select_4 = aten.index_select(cat_1, 0, torch.tensor([0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31, 32, 33, 35, 36, 37, 38, 39, 40, 41, 42, 44, 45, 46, 47, 48, 49, 50, 51, 52, 53, 54, 55, 56, 57, 58, 59, 60, 61, 62, 63, 64, 65, 66, 67, 68, 69, 70, 71, 72, 73, 74, 75, 76, 77, 78, 79, 80, 81, 82, 83, 84, 85, 86, 87, 88, 89, 90, 91, 92, 93, 94, 95, 96, 97, 98, 99, 100, 101, 102, 103, 104, 105, 106, 107, 108, 109, 110, 111, 112, 113, 114, 115, 116, 117, 118], dtype=torch.int64, device=inputs.device))
    sub_2 = torch.ops.aten.sub.Tensor(index_select_4, index_select_3)
    eq_8 = torch.ops.aten.eq.Tensor(torch.tensor([0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31, 32, 34, 35, 36, 37, 38, 39, 40, 41, 43, 44, 45, 46, 47, 48, 49, 50, 52, 53, 54, 55, 56, 57, 58, 59, 60, 61, 62, 63, 64, 65, 66, 67, 68, 69, 70, 71, 72, 73, 74, 75, 76, 77, 78, 79, 80, 81, 82, 83, 84, 85, 86, 87, 88, 89, 90, 91, 92, 93, 94, 95, 96, 97, 98, 99, 100, 101, 102, 103, 104, 105, 106, 107, 108, 109, 110, 111, 112, 113, 114, 115, 116, 117, 118], dtype=torch.int64, device=inputs.device), torch.tensor([0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31, 32, 33, 35, 36, 37, 38, 39, 40, 41, 42, 44, 45, 46, 47, 48, 49, 50, 51, 52, 53, 54, 55, 56, 57, 58, 59, 60, 61, 62, 63, 64, 65, 66, 67, 68, 69, 70, 71, 72, 73, 74, 75, 76, 77, 78, 79, 80, 81, 82, 83, 84, 85, 86, 87, 88, 89, 90, 91, 92, 93, 94, 95, 96, 97, 98, 99, 100, 101, 102, 103, 104, 105, 106, 107, 108, 109, 110, 111, 112, 113, 114, 115, 116, 117, 118], dtype=torch.int64, device=inputs.device))
    add_1 = torch.ops.aten.add.Tensor(sub_2, eq_8)
    div_2 = torch.ops.aten.div.Tensor(torch.tensor([1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0, 100000.0], dtype=torch.float32, device=inputs.device), add_1)
    div_3 = torch.ops.aten.div.Tensor(torch.tensor([0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5], dtype=torch.float32, device=inputs.device), div_2)
    sub_3 = torch.ops.aten.sub.Tensor(index_select_3, div_3)
    numpy_t_2 = aten.numpy_T(inputs)
    contiguous_1 = aten.contiguous(numpy_t_2)
    index_select_5 = aten.index_select(contiguous_1, 0, torch.tensor([0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1, 6, 6, 6, 6, 6, 6, 6, 6, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 5, 4, 3, 7, 9, 8, 10, 7, 10, 6, 7, 7, 8, 7, 6, 10, 8, 7, 9, 6, 8, 8, 7, 8, 7, 6, 7, 8, 6, 9, 8, 6, 6, 7, 6], dtype=torch.int64, device=inputs.device))
    unsqueeze_4 = aten.unsqueeze(sub_3, 1)
    sub__1 = torch.ops.aten.sub_.Tensor(index_select_5, unsqueeze_4)
    unsqueeze_5 = aten.unsqueeze(div_2, 1)
    mul__1 = torch.ops.aten.mul_.Tensor(sub__1, unsqueeze_5)
    unsqueeze_6 = aten.unsqueeze(torch.tensor([-3.0000000054977558e+38, -3.0000000054977558e+38, -3.0000000054977558e+38, -3.0000000054977558e+38, -3.0000000054977558e+38, -3.0000000054977558e+38, -3.0000000054977558e+38, -3.0000000054977558e+38, -3.0000000054977558e+38, -3.0000000054977558e+38, -3.0000000054977558e+38, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0], dtype=torch.float32, device=inputs.device), 1)
    clamp_min__1 = torch.ops.aten.clamp_min_.Tensor(mul__1, unsqueeze_6)
    unsqueeze_7 = aten.unsqueeze(torch.tensor([3.0000000054977558e+38, 3.0000000054977558e+38, 3.0000000054977558e+38, 3.0000000054977558e+38, 3.0000000054977558e+38, 3.0000000054977558e+38, 3.0000000054977558e+38, 3.0000000054977558e+38, 3.0000000054977558e+38, 3.0000000054977558e+38, 3.0000000054977558e+38, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0], dtype=torch.float32, device=inputs.device), 1)
    clamp_max__1 = torch.ops.aten.clamp_max_.Tensor(clamp_min__1, unsqueeze_7)
    slice_2 = torch.ops.aten.slice.Tensor(clamp_max__1, 0, 0, 126)
    numpy_t_3 = aten.numpy_T(slice_2)
    linear_3 = aten.linear(numpy_t_3, weights['members.1.body.0.linear.weight'], weights['members.1.body.0.linear.bias'])
    relu_2 = aten.relu(linear_3)
    dropout_2 = aten.dropout(relu_2, 0.1, False)
    linear_4 = aten.linear(dropout_2, weights['members.1.body.1.linear.weight'], weights['members.1.body.1.linear.bias'])
    relu_3 = aten.relu(linear_4)
    dropout_3 = aten.dropout(relu_3, 0.1, False)
    linear_5 = aten.linear(dropout_3, weights['members.1.body.2.linear.weight'], weights['members.1.body.2.linear.bias'])
    relu_4 = aten.relu(linear_5)
    dropout_4 = aten.dropout(relu_4, 0.1, False)
    linear_6 = aten.linear(dropout_4, weights['members.1.body.3.linear.weight'], weights['members.1.body.3.linear.bias'])
    index_select_6 = aten.index_select(inputs, 1, torch.tensor([0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10], dtype=torch.int64, device=inputs.device))
    linear_7 = aten.linear(index_select_6, weights['members.2.body.0.linear.weight'], weights['members.2.body.0.linear.bias'])
    silu = aten.silu(linear_7)
    linear_8 = aten.linear(silu, weights['members.2.body.1.linear.weight'], weights['members.2.body.1.linear.bias'])
    silu_1 = aten.silu(linear_8)
    linear_9 = aten.linear(silu_1, weights['members.2.body.2.linear.weight'], weights['members.2.body.2.linear.bias'])
    silu_2 = aten.silu(linear_9)
    linear_10 = aten.linear(silu_2, weights['members.2.body.3.linear.weight'], weights['members.2.body.3.linear.bias'])
    log_softmax = torch.ops.aten.log_softmax.int(linear_2, 1)
    add_2 = torch.ops.aten.add.Tensor(log_softmax, -0.09097190201530758)
    log_softmax_1 = torch.ops.aten.log_softmax.int(linear_6, 1)
    add_3 = torch.ops.aten.add.Tensor(log_softmax_1, -3.1354929159294747)
    log_softmax_2 = torch.ops.aten.log_softmax.int(linear_10, 1)
    add_4 = torch.ops.aten.add.Tensor(log_softmax_2, -3.1354929159294747)
    stack = aten.stack([add_2, add_3, add_4])
    logsumexp = aten.logsumexp(stack, [0])
    return logsumexp


class InferenceModule(nn.Module):
    """Maps raw inputs to class probabilities, or to values in the targets' units.

    The inputs are pixels, or a float64 per column: a number, a date's days since 1970, or a category's code.
    `preprocessing` is the content of preprocessing.json.
    """

    # For a table, these buffers have one entry per input feature. Images have `mean` and `deviation`, per channel.
    column: Tensor  # The index of the source column.
    kind: Tensor  # 0: scaled number, 1: missing-value indicator, 2: category indicator, 3: periodic date feature.
    na_values: Tensor  # Optional: a row of the numbers that mean missing.
    low: Tensor
    high: Tensor
    median: Tensor
    tail: Tensor  # The scale of the asinh transform, or 0 for none.
    mean: Tensor
    deviation: Tensor
    level: Tensor  # The category code that gives +1.
    opposite: Tensor  # The category code that gives -1.
    frequency: Tensor
    phase: Tensor
    # The standard deviation and the mean of each regression target.
    units: Tensor
    origins: Tensor

    def __init__(self, preprocessing: dict[str, Any], network: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.network, self.on_table, self.classifies = network, "columns" in preprocessing, "labels" in preprocessing
        buffers = preprocessing["inputs"] | {name: preprocessing.get(name, 0) for name in ("units", "origins")}
        for name, values in buffers.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.float64), persistent=False)

    def forward(self, raw: Tensor) -> Tensor:
        outputs = self.network(self.preprocess_rows(raw) if self.on_table else self.preprocess_images(raw)).double()
        return outputs.softmax(1) if self.classifies else outputs * self.units + self.origins

    def preprocess_images(self, images: Tensor) -> Tensor:
        """Normalize images of shape (count, height, width[, channels]), and move the channels first."""
        images = images[..., None] if images.ndim == 3 else images
        return ((images.float() - self.mean.float()) / self.deviation.float()).permute(0, 3, 1, 2).contiguous()

    def preprocess_rows(self, rows: Tensor) -> Tensor:
        """Compute the network's input features from raw rows of shape (count, columns)."""
        values = rows.index_select(1, self.column.long())
        is_present = values.abs() < torch.inf
        if hasattr(self, "na_values"):
            is_present = is_present & ((values[..., None] == self.na_values).double().sum(2) == 0)
        centered = torch.where(is_present, values.maximum(self.low).minimum(self.high) - self.median, 0.0)
        magnitude = centered.abs() / torch.where(self.tail > 0, self.tail, 1.0)
        # ONNX Runtime has no float64 Asinh.
        asinh = centered.sign() * (magnitude + (magnitude * magnitude + 1).sqrt()).log()
        features = (torch.where(self.tail > 0, asinh, centered) - self.mean) / self.deviation
        indicator = (values == self.level).double() - (values == self.opposite).double()
        periodic = torch.where(is_present, (values * self.frequency + self.phase).sin(), 0.0)
        for kind, alternative in enumerate((1 - is_present.double(), indicator, periodic), 1):
            features = torch.where(self.kind == kind, alternative, features)
        return features.float()


class Model:
    """The network with its preprocessing. `labels` has the class of each output, or is None for regression."""

    def __init__(self, preprocessing, weights):
        self.preprocessing, self.labels = preprocessing, preprocessing.get("labels")
        self.module = InferenceModule(preprocessing, lambda inputs: run_network(weights, inputs))

    def predict(self, data):
        """Predict a label, or the target's value, for each example.

        Args:
            data: A DataFrame, or a list of rows. A row is a dict by column name, or its cells in the training order.

        Returns:
            A list with an item per example. For several regression targets, each item is a list.

        Raises:
            ValueError: If a row lacks a column, or has a number or date that cannot be parsed.
        """
        outputs = self.answers(data)
        return [self.labels[index] for index in outputs.argmax(1)] if self.labels else outputs.squeeze(1).tolist()

    def answers(self, data):
        """Return a float64 tensor with a row per example: the probability of each of `labels`, or each target's value.

        The argument and the errors are those of `predict`.
        """
        rows = data.to_dict("records") if hasattr(data, "to_dict") else data
        layouts = {len(names): names for names in self.preprocessing["layouts"]}  # With and without the target.
        rows = (row if isinstance(row, dict) else dict(zip(layouts[len(row)], row)) for row in rows)
        rows = ({" ".join(str(name).split()): cell for name, cell in row.items()} for row in rows)
        cells = [[self._parse_cell(column, row) for column in self.preprocessing["columns"]] for row in rows]
        # Without rows, a placeholder row gives the empty result its width.
        raw = torch.tensor(cells or [[0] * len(self.preprocessing["columns"])], dtype=torch.float64)
        return torch.cat([self.module(batch) for batch in raw.split(256)])[: len(cells)]

    def _parse_cell(self, column, row):
        """Return the row's value in `column` as a number: a category's code, hours, or days since 1970."""
        name = column["name"]
        matches = [name] if name in row else [key for key in row if key.casefold() == name.casefold()]
        if len(matches) != 1:
            raise ValueError(f"The rows lack the column {name!r}.")
        cell = row[matches[0]]
        text = "" if cell is None else str(cell.item() if hasattr(cell, "item") else cell).strip()
        if column["kind"] == "text":
            return column["codes"].get(text, column["codes"].get(text.lower(), -1) if len(text) > 2 else -1)
        if text.lower() in self.preprocessing["no_number"]:
            return torch.nan
        if column["unit"] == self.preprocessing["clock_unit"] and ":" in text:
            hours, minutes, seconds, am_pm = re.fullmatch(r"(\d+):(\d+):?([\d.]*) ?([ap]m|)", text.lower()).groups()
            hours = int(hours) % 12 + 12 * (am_pm == "pm") if am_pm else int(hours)
            return hours + int(minutes) / 60 + float(seconds or 0) / 3600
        if column["kind"] == "number":
            return float(text.removesuffix(column["unit"]))
        return (datetime.fromisoformat(text).replace(tzinfo=None) - datetime(1970, 1, 1)).total_seconds() / 86_400


def load(directory=None):
    """Return the Model that is stored in `directory`, by default the directory of this file.

    Raises OSError if preprocessing.json or model.safetensors cannot be read.
    """
    directory = Path(directory or Path(__file__).parent)
    preprocessing = json.loads((directory / "preprocessing.json").read_bytes())
    return Model(preprocessing, load_file(directory / "model.safetensors"))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("Usage: model.py ROWS.csv. It prints a JSON list of predictions.")
    model, content = load(), Path(sys.argv[1]).read_bytes()
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        text = content.decode(model.preprocessing["text_encoding"])
    names, *records = csv.reader(io.StringIO(text.strip("\r\n"), newline=""))
    # An empty line is a row only if the file has a single column.
    records = [record for record in records if len(names) == 1 or len(record) > 1 or "".join(record).strip()]
    # Concatenated files repeat the header, possibly after a byte order mark.
    header = [name.strip('\ufeff" ').lower() for name in names]
    records = [record for record in records if [cell.strip('\ufeff" ').lower() for cell in record] != header]
    print(json.dumps(model.predict([dict(zip_longest(names, record[: len(names)])) for record in records])))
