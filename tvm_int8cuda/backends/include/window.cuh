// How a filter or a pool slides over an NHWC image: see problems/window.py.
#pragma once

namespace int8cuda {

struct Window {
  int images, height, width, channels, out_height, out_width;
  int rows, columns, stride_y, stride_x, dilation_y, dilation_x;
  int top, left, bottom, right, pad_value;

  template <class A>
  static Window of(const A& a, int pad_value = 0) {
    Window w;
    w.images = a.images, w.height = a.height, w.width = a.width, w.channels = a.channels;
    w.out_height = a.out_height, w.out_width = a.out_width, w.rows = a.rows, w.columns = a.columns;
    w.stride_y = a.stride_y, w.stride_x = a.stride_x;
    w.dilation_y = a.dilation_y, w.dilation_x = a.dilation_x;
    w.top = a.top, w.left = a.left, w.bottom = a.bottom, w.right = a.right;
    w.pad_value = pad_value;
    return w;
  }
};

}  // namespace int8cuda
