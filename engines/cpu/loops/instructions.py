"""The few instructions of the loops that differ between x86-64 and Arm64, as IR.

The loops only name them, and ``lowering.export`` adds one of these texts. So one process can compile for both.
"""

# Each floating-point mode also rounds to nearest, with every exception masked.
X86_64 = """
define i64 @rnnl.pause() alwaysinline {
    call void @llvm.x86.sse2.pause()
    ret i64 0
}
; x86 keeps fetched instructions coherent by itself.
define i64 @rnnl.refetch_code() alwaysinline {
    ret i64 0
}
define i64 @rnnl.float_mode(i64 %flushes) alwaysinline {
    %bits = mul i64 %flushes, u0x8040
    %mode = or i64 %bits, u0x1F80
    ret i64 %mode
}
define i64 @rnnl.set_float_mode(i64 %mode) alwaysinline {
    %slot = alloca i32
    call void @llvm.x86.sse.stmxcsr(ptr %slot)
    %bits = load i32, ptr %slot
    %old = zext i32 %bits to i64
    %new = trunc i64 %mode to i32
    store i32 %new, ptr %slot
    call void @llvm.x86.sse.ldmxcsr(ptr %slot)
    ret i64 %old
}
"""

ARM64 = """
; Arm's yield takes no time at all on most cores, and the waits count their turns.
define i64 @rnnl.pause() alwaysinline {
    call void @llvm.aarch64.isb(i32 15)
    ret i64 0
}
define i64 @rnnl.refetch_code() alwaysinline {
    call void @llvm.aarch64.isb(i32 15)
    ret i64 0
}
define i64 @rnnl.float_mode(i64 %flushes) alwaysinline {
    %mode = shl i64 %flushes, 24
    ret i64 %mode
}
define i64 @rnnl.set_float_mode(i64 %mode) alwaysinline {
    %old = call i64 @llvm.aarch64.get.fpcr()
    call void @llvm.aarch64.set.fpcr(i64 %mode)
    ret i64 %old
}
"""
